-- A real vshard storage. It prints its address, and the test configures it through `app`.
-- Usage: tarantool vshard_storage.lua REPLICASET_UUID INSTANCE_UUID [MASTER_ADDRESS]
local hash = require('vshard.hash')
vshard = require('vshard')

local replicaset_uuid, instance_uuid, master = arg[1], arg[2], arg[3]
local LISTEN = '127.0.0.1:0'

box.cfg({
    listen = LISTEN,
    replicaset_uuid = replicaset_uuid,
    instance_uuid = instance_uuid,
    replication = master and ('app:secret@' .. master),
    read_only = master ~= nil,
    memtx_memory = 64 * 1024 * 1024,
    log_level = 3,
})

if not master then
    box.schema.user.create('app', {password = 'secret'})
    box.schema.user.grant('app', 'super')
    box.schema.user.grant('app', 'execute', 'role', 'replication', {if_not_exists = true})
    local counters = box.schema.space.create('counters', {
        format = {{'key', 'string'}, {'bucket_id', 'unsigned'}, {'count', 'unsigned'}},
    })
    counters:create_index('key')
    counters:create_index('bucket_id', {parts = {'bucket_id'}, unique = false})
end

app = {}

function app.configure(sharding, bucket_count)
    local config = {listen = LISTEN, sharding = sharding, bucket_count = bucket_count}
    config.rebalancer_mode = 'off'
    vshard.storage.cfg(config, instance_uuid)
    return true
end

-- A new master moves no bucket until it has heard from its replicas.
function app.await_sync()
    while vshard.storage.internal.is_bucket_in_sync == false do
        require('fiber').sleep(0.01)
    end
    return true
end

function app.bump(key, bucket_id)
    box.space.counters:upsert({key, bucket_id, 1}, {{'+', 3, 1}})
    return box.space.counters:get(key).count
end

function app.count(key)
    local row = box.space.counters:get(key)
    return row and row.count
end

function app.bucket_id(name, key, bucket_count)
    return hash[name](key) % bucket_count + 1
end

function app.whoami()
    return box.info.uuid
end

function app.raise()
    error('boom')
end

function app.decline()
    return nil, {message = 'no funds'}
end

print(box.info.listen)
io.stdout:flush()
