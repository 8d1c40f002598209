"""`mix`: its weights, and the order in which its inputs take turns."""
