-- net.box against a gateway. Usage: tarantool gateway.lua ADDRESS
local check = require('check')
local netbox = require('net.box')
local uuid = require('uuid')

local function connect(user, password)
    return netbox.connect(arg[1], {user = user, password = password, wait_connected = 60})
end

check.run(function()
    local conn = connect('writer', 'writer-password')
    local function call(name, ...) return conn:call(name, {...}) end
    check.equal(conn:ping(), true)

    local row = {id = 7, name = 'Привет', tags = {'a', 'b'}, token = uuid.new(), raw = '\255\0'}
    check.ok(call('bucketry.insert', 'kv', row))
    check.equal(check.ok(call('bucketry.get', 'kv', 7)), row)
    check.equal(check.fails(call('bucketry.insert', 'kv', row)).kind, 'already_exists')
    local decimal = require('decimal')
    check.ok(call('bucketry.update', 'kv', 7, {set = {n = decimal.new('-0.25')}}))
    local added = check.ok(call('bucketry.update', 'kv', {7}, {add = {n = 2}, set = {}}))
    check.equal(tostring(added.n), '1.75')

    local bucket = call('vshard.router.bucket_id_mpcrc32', 7)
    check.equal(check.ok(call('vshard.router.callro', bucket, 'get', {'kv', 7})).raw, row.raw)
    check.ok(call('vshard.router.callrw', bucket, 'delete', {'kv', 7}, {timeout = 30}))
    check.equal(check.ok(call('bucketry.get', 'kv', 7)), nil)

    local futures = {}
    for id = 1, 2000 do
        futures[id] = conn:call('bucketry.replace', {'kv', {id = id}}, {is_async = true})
    end
    for _, future in ipairs(futures) do
        check.equal(future:wait_result(60), {true})
    end
    check.equal(call('bucketry.count', 'kv'), 2000)

    local _, unknown = pcall(call, 'crud.get', 'kv', 7)
    check.equal(unknown.code, box.error.NO_SUCH_PROC)
    local reader = connect('reader', 'reader-password')
    local _, denied = pcall(reader.call, reader, 'bucketry.delete', {'kv', 7})
    check.equal(denied.code, box.error.ACCESS_DENIED)
    check.equal(connect('writer', 'wrong').error:match('wrong user name'), 'wrong user name')
end)
