import numpy as np

from featcache.datasets.index import FILE_FACTS


def sizes_of(count, width, height):
    files = np.zeros(count, FILE_FACTS)
    files["width"], files["height"] = width, height
    return files
