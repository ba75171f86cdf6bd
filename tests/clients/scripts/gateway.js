// npm's `tarantool-driver` against a gateway. Usage: node gateway.js HOST:PORT
// It prints "idle" after its calls, and ends once the gateway has closed the connection.

import assert from "node:assert/strict";
import { once } from "node:events";
import Tarantool from "tarantool-driver";

const [host, port] = String(process.argv[2]).split(":");

/** @param {string} username */
function connect(username) {
  const password = `${username}-password`;
  return new Tarantool({ host, port: Number(port), username, password, retryStrategy: () => null });
}

const db = connect("writer");

// The driver sends each integer beyond 32 bits as a float.
const id = 5_000_000_000;
const row = { id, at: -3_000_000_000, part: 0.5 };
assert.deepEqual(await db.call("bucketry.get", "kv", id), [[null]]);
assert.deepEqual(await db.call("bucketry.insert", "kv", { ...row, at: 0 }), [[true]]);
assert.deepEqual(await db.call("bucketry.update", "kv", [id], { add: { at: row.at } }), [[row]]);

const [[bucket]] = await db.call("vshard.router.bucket_id_mpcrc32", id);
assert.deepEqual(await db.call("vshard.router.callro", bucket, "get", ["kv", id]), [[row]]);

const orders = [0, 1, 2].map((n) => ({ account: id, id: Number.MAX_SAFE_INTEGER - n })).reverse();
const inserts = orders.map((order) => ["insert", "orders", order]);
assert.deepEqual(await db.call("bucketry.batch", inserts), [[true, true, true]]);
const [[page]] = await db.call("bucketry.select", "orders", { eq: id });
assert.deepEqual(page.rows, orders);

const [[result], [error]] = await db.call("bucketry.insert", "kv", row);
assert.deepEqual([result, error.kind], [null, "already_exists"]);
const [, [fraction]] = await db.call("bucketry.get", "kv", id + 0.5);
assert.match(fraction.message, /holds a float/);

const reader = connect("reader");
await assert.rejects(reader.call("bucketry.delete", "kv", id), /access denied/);
reader.disconnect();

console.log("idle");
await once(db, "close");
