"""The side with effects: model calls, tools and transcript fetches. No vendor names."""
