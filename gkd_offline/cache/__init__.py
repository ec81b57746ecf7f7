"""The feature cache: manifest, codecs, containers, writer and reader."""
