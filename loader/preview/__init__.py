"""What `Pipe.preview` and `feedline preview` show: samples as a picture, or else as a table."""
