"""Small problems with exact answers, built without our solvers so that they can check them."""
