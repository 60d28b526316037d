"""Where MONAI Label looks for an app. Start it with ``adstage label``, which also closes the server to outsiders."""

from adstage.label.app import AdstageApp

__all__ = ["AdstageApp"]
