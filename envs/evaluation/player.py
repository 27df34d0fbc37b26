from playshards.envs.evaluation.benchmarks import state_digest as state_digest  # MOVED
