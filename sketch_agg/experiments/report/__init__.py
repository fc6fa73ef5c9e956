"""Tables, figures and a page from the folders of runs. Imports no TensorFlow."""
