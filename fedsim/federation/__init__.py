"""The Flower app: the server's rounds, the nodes, and what strategies see of both."""
