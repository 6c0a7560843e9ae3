"""Whether AMQP and the management API lead to one cluster, by the names that they give."""


def is_default_name(cluster: str) -> bool:
    """With no `cluster_name` set, a node reports its own name, with its full host name."""
    return cluster.count("@") == 1


def is_member(name: str, api_name: str, nodes: list[str]) -> bool | None:
    """Whether the node with that default name is among the API's. None if names cannot tell."""
    prefix, _, host = name.partition("@")
    api_host = api_name.partition("@")[2]
    alike = [node.partition("@")[2] for node in nodes if node.startswith(f"{prefix}@")]
    if len(nodes) == 1 or (nodes and not alike):
        return False
    short, _, domain = host.partition(".")
    is_listed = any(each.partition(".")[0] == short for each in alike)
    if alike and (host == api_host or (is_listed and domain == api_host.partition(".")[2])):
        return True
    return None
