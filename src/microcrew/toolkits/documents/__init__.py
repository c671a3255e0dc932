"""Search in a folder of documents.

A search starts in toolkit.py. reading.py sees which files have changed and cuts those into passages, index.py stores
them, and ranking.py picks the best, by meaning and by words.
"""

from microcrew.toolkits.documents.reading import Passage
from microcrew.toolkits.documents.toolkit import Documents

__all__ = ["Documents", "Passage"]
