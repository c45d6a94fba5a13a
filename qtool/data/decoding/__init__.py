"""What the readers build on: file formats, and the preprocessing of what the files hold."""
