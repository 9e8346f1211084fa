"""Schedules, which turn a batch of paths into optimiser steps."""
