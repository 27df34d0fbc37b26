from playshards.shard_tools.sources.browser import files_below, find_file, needed_file  # MOVED  # noqa: F401
from playshards.shard_tools.sources.source import dataset_folders, file_name, only_folder  # MOVED  # noqa: F401
