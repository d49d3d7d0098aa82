"""The times of files, as a rank reads them on its virtual clock."""
