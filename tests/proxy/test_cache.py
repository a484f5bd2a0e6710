from whiffletree.proxy.cache import cache_folder


def test_the_cache_is_where_released_versions_kept_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_folder() == tmp_path / ".cache/whiffletree"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my caché"))
    assert cache_folder() == tmp_path / "my caché/whiffletree"
