"""The data-frame operations. pandas is imported only when one of them is used."""
