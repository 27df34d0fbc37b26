from playshards.aliases import serve_bare_name as serve_bare_name  # MOVED
