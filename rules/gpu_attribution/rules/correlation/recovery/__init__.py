"""The recovery phase: did the job survive the event, or only print it?"""
