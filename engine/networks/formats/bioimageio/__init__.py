"""Models to and from bioimage.io packages, the format of the BioImage Model Zoo."""
