"""The conversion of each kind of model to audit cases. The checks of a tree are in `checks`."""
