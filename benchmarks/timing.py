"""Timing a study's calls, once each and in order."""

import io
import time

import matplotlib
from matplotlib import pyplot

matplotlib.use("agg")


class Stopwatch(dict):
    """Seconds by call."""

    def time(self, name, call):
        start = time.perf_counter()
        value = call()
        self[name] = time.perf_counter() - start
        return value

    def time_plot(self, name, plot):
        def draw():
            (figure := plot()).savefig(io.BytesIO())
            pyplot.close(figure)

        self.time(name, draw)
