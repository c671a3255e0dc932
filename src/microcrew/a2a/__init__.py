"""The A2A protocol, by the official SDK: values as its parts, and the client behind `Remote`."""
