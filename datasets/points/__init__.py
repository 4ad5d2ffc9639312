"""Points that mark objects: read from a table, placed among an image's voxels, and drawn as volumes.

Everywhere, points are an array with a row of z,y,x for each. The centre of the first voxel is at 0,0,0.
"""
