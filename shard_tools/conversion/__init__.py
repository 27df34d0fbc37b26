"""The conversion job: plan the shards, build them in parallel, publish the manifest."""
