"""What `nvfp4 bench` times."""
