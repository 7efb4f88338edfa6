"""Reading numbers and words back from a figure."""

import numpy as np


def drawn(ax, gid):
    return [artist for artist in ax.get_children() if artist.get_gid() == gid]


def points(line):
    xy = line.get_xydata()
    return xy[np.isfinite(xy).all(axis=1)]


def band(ax, gid):
    """The places, and the lower and upper ends, of the bands or bars of one kind."""
    vertices = np.concatenate([path.vertices for each in drawn(ax, gid) for path in each.get_paths()])
    places = np.unique(vertices[:, 0])
    ends = [vertices[vertices[:, 0] == place, 1] for place in places]
    return places, np.array([each.min() for each in ends]), np.array([each.max() for each in ends])


def bars(ax, gid):
    """Horizontal bars as `(row, low, high)`."""
    (lines,) = drawn(ax, gid)
    return np.array([[start[1], start[0], end[0]] for start, end in lines.get_segments()])


def words(texts):
    return [text.get_text().replace(r"\$", "$") for text in texts]


def legend(ax):
    return words(ax.get_legend().get_texts())


def hatched(ax):
    return [(each.get_x(), each.get_x() + each.get_width()) for each in ax.patches if each.get_hatch()]
