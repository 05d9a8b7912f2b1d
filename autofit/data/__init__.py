"""Users' data files, read as rows."""
