env: {}
