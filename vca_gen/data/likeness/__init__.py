"""Finds pictures that are alike: a sample and the training picture that it copies, or two shots of one scene."""
