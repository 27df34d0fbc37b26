"""What CALVIN's layout calls the small files beside its frames."""

RANGES_FILE = "ep_start_end_ids.npy"
SCENES_FILE = "scene_info.npy"
STATISTICS_FILE = "statistics.yaml"
HYDRA_FOLDER = ".hydra"
MARKER = "playshards.npz"  # CALVIN's data module exits unless it sees some npz file
