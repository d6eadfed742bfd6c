"""The release number, where every layer and the build can read it."""

VERSION = "0.1.0"
