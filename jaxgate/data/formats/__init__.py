"""One reader for each format of labelled images."""
