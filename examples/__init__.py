"""Scripts that show jaxcart at work. The tests import them."""
