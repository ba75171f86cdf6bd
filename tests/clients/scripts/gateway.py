"""PyPI's `tarantool` against a gateway. Usage: python3 gateway.py HOST:PORT"""

import decimal
import sys
import unittest
import uuid
from typing import Any

import tarantool

HOST, PORT = sys.argv.pop().rsplit(":", 1)


def connect(user: str | None = None, password: str | None = None) -> Any:
    return tarantool.Connection(HOST, int(PORT), user=user, password=password)


class Gateway(unittest.TestCase):
    def setUp(self) -> None:
        self.connection = connect("writer", "writer-password")
        self.addCleanup(self.connection.close)

    def call(self, function: str, *arguments: Any) -> Any:
        (result,) = self.connection.call(function, arguments).data
        return result

    def failure(self, function: str, *arguments: Any) -> Any:
        result, error = self.connection.call(function, arguments).data
        self.assertIsNone(result)
        return error

    def test_a_row_comes_back_as_it_went(self) -> None:
        row = {
            "id": 2**64 - 1,
            "text": "Привет",
            "raw": b"\xff\x00",
            "token": uuid.uuid4(),
            "price": decimal.Decimal("1.10"),
            "nested": {"list": [1.5, None, True]},
        }
        self.assertIs(self.call("bucketry.insert", "kv", row), True)
        self.assertEqual(self.call("bucketry.get", "kv", row["id"]), row)
        changes = {"add": {"price": decimal.Decimal("-2.005")}}
        updated = self.call("bucketry.update", "kv", row["id"], changes)
        self.assertEqual(updated["price"], decimal.Decimal("-0.905"))
        self.call("bucketry.delete", "kv", [row["id"]])
        self.assertIsNone(self.call("bucketry.get", "kv", row["id"]))

    def test_procedures_run_in_vshards_convention(self) -> None:
        count = self.call("vshard.router.bucket_count")
        bucket = self.call("vshard.router.bucket_id_mpcrc32", 1)
        self.assertEqual(bucket, 1609117613 % count + 1)
        self.call("vshard.router.callrw", bucket, "replace", ["kv", {"id": 1}])
        self.assertEqual(self.call("vshard.router.callro", bucket, "get", ["kv", 1]), {"id": 1})
        for name in ("callre", "callbro", "callbre"):
            self.assertEqual(self.call(f"vshard.router.{name}", bucket, "echo", [5]), 5)
        for mode in ("read", "write", {"mode": "read", "balance": True}):
            self.assertEqual(self.call("vshard.router.call", bucket, mode, "echo", [5]), 5)

    def test_a_batch_is_atomic_and_a_select_is_paged(self) -> None:
        rows = [{"account": 3, "id": n} for n in range(5)]
        inserts = [["insert", "orders", row] for row in rows]
        error = self.failure("bucketry.batch", [*inserts, inserts[0]])
        self.assertEqual(error["kind"], "already_exists")
        self.assertEqual(self.call("bucketry.count", "orders"), 0)
        self.call("bucketry.batch", inserts)
        for function, options in (
            ("bucketry.select", {"eq": 3}),
            ("bucketry.select", {"shard_key": 3, "ge": [3, 0]}),
            ("bucketry.scan", {}),
        ):
            first = self.call(function, "orders", {**options, "limit": 3})
            rest = self.call(function, "orders", {**options, "after": first["next"]})
            self.assertEqual((first["rows"], rest["rows"]), (rows[:3], rows[3:]))
            self.assertIsNone(rest["next"])
        below = {"shard_key": 3, "lt": 3}
        page = {"rows": rows[:3], "next": None}
        self.assertEqual(self.call("bucketry.select", "orders", below), page)
        self.assertEqual(self.call("bucketry.batch", [["select", "orders", below]]), [page])

    def test_a_mistake_gets_its_kind_and_a_remedy(self) -> None:
        for kind, hint, function, *arguments in (
            ("no_such_space", "did you mean", "bucketry.get", "kw", 1),
            ("invalid_input", "type int", "bucketry.get", "kv", "one"),
            ("invalid_input", "space's name", "bucketry.get"),
            ("invalid_input", "one or more", "bucketry.batch", []),
            ("invalid_input", "shard_key", "bucketry.select", "orders", {}),
            ("invalid_input", '"timeuot"', "bucketry.get", "kv", 1, {"timeuot": 1}),
            ("invalid_input", '"limt"', "bucketry.scan", "kv", {"limt": 1}),
            ("invalid_input", '"mod"', "vshard.router.call", 1, {"mod": "read"}, "echo", [1]),
            ("invalid_input", "too many", "bucketry.count", "kv", {}, {"timeout": 1}),
            ("not_found", "insert it first", "bucketry.update", "kv", 404, {"add": {"n": 1}}),
            ("invalid_input", "no bucket 99999", "vshard.router.callro", 99999, "echo", [1]),
            ("no_such_procedure", "absent", "vshard.router.callrw", 1, "absent"),
            ("aborted", "boom", "vshard.router.callrw", 1, "fail"),
        ):
            with self.subTest(hint):
                error = self.failure(str(function), *arguments)
                self.assertEqual(error["kind"], kind)
                self.assertIn(hint, error["message"])

    def test_a_whole_float_passes_where_an_int_is_declared(self) -> None:
        self.call("bucketry.replace", "kv", {"id": 6e9, "other": 2.0})
        bucket = float(self.call("vshard.router.bucket_id_mpcrc32", 6e9))
        row = self.call("vshard.router.callro", bucket, "get", ["kv", [6e9]])
        self.assertEqual(repr(row), "{'id': 6000000000, 'other': 2.0}")
        for inexact in (0.5, 2.0**53):
            self.assertIn("holds a float", self.failure("bucketry.get", "kv", inexact)["message"])

    def test_a_connection_pool_finds_the_gateway_writable(self) -> None:
        pool = tarantool.ConnectionPool(
            [{"host": HOST, "port": int(PORT)}], user="writer", password="writer-password"
        )
        self.addCleanup(pool.close)
        pool.call("bucketry.replace", "kv", {"id": 2}, mode=tarantool.Mode.RW)
        for mode in (tarantool.Mode.ANY, tarantool.Mode.PREFER_RO, tarantool.Mode.PREFER_RW):
            self.assertEqual(pool.call("bucketry.get", "kv", 2, mode=mode).data, [{"id": 2}])

    def test_the_door_is_locked(self) -> None:
        with self.assertRaisesRegex(tarantool.Error, "wrong user name or password"):
            connect("writer", "wrong")
        for connection in (connect(), connect("reader", "reader-password")):
            self.addCleanup(connection.close)
            with self.assertRaises(tarantool.DatabaseError) as caught:
                connection.call("bucketry.delete", ("kv", 1))
            self.assertEqual(caught.exception.code, 42)


if __name__ == "__main__":
    unittest.main()
