"""Facts about cards, releases and faults: data files with their sources, read on first use.

`doctor`, `explain` and the agent share them, and do not judge a card or a release that is newer than the files. To add
one, edit cards.toml, cuda.toml, libraries.toml or bad_releases.toml, each of which describes its own fields.
"""
