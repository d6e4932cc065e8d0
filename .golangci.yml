version: "2"

run:
  tests: true

linters:
  default: standard
  exclusions:
    presets:
      # Close, Flush, os.Remove and printing, whose errors seldom have a use.
      - std-error-handling

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
