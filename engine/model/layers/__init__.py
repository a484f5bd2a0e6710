"""One file for each kind of layer. `base.Layer` is the protocol that they all follow."""
