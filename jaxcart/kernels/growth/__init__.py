"""The compiled functions that allocate a batch of trees and grow it level by level."""
