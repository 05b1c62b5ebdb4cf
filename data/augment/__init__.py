"""From a picture to a view: crops, and the policies that follow them."""
