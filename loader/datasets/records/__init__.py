"""Formats that store one record after another: tar, MDS, TFRecord and RecordIO."""
