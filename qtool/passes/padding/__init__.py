"""Running the layers of an encoder that treat each token alone on the real tokens only."""
