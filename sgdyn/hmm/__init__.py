"""The hidden Markov model of strategic groups."""

# Importing a kind of result lets `sgdyn.load` rebuild it.
from sgdyn.hmm import bootstrap_results as bootstrap_results
