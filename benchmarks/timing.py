"""Timing a study's calls, once each and in order."""

import io
import time

import matplotlib
from matplotlib import pyplot

import sgdyn

matplotlib.use("agg")


class Stopwatch(dict):
    """Seconds by call. A call that follows a fit may take a second, or as long as that fit."""

    def __init__(self):
        self.allowed, self._fit_seconds = {}, 0.0

    def time(self, name, call, waits=False):
        """`waits` marks a call that has no such limit, because it fits or shows its progress."""
        start = time.perf_counter()
        value = call()
        self[name] = time.perf_counter() - start
        if not waits:
            self.allowed[name] = max(self._fit_seconds, 1.0)
        return value

    def time_fit(self, name, call):
        result = self.time(name, call, waits=True)
        self._fit_seconds = self[name]
        return result

    def time_plot(self, name, plot):
        def draw():
            (figure := plot()).savefig(io.BytesIO())
            pyplot.close(figure)

        self.time(name, draw)


def save_and_load(watch, prefix, result):
    file = io.BytesIO()
    watch.time(f"{prefix}save", lambda: result.save(file))
    watch.time(f"{prefix}load", lambda: sgdyn.load(io.BytesIO(file.getvalue())))
