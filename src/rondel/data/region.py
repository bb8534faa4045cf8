"""The name under which older pickles of a dataset, or of a model that holds one, find MappedFiles."""

from rondel.data.mapped_files import MappedFiles

Region = MappedFiles
