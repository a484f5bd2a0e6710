"""Devices and hosts: the mesh, several processes as one run, and where arrays live."""
