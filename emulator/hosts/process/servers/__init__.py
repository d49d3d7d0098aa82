"""Interpreters that have imported torch, from which ranks are made."""
