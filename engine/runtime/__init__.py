"""From a graph to a plan (fusion, algorithms, buffers), and running and timing plans."""
