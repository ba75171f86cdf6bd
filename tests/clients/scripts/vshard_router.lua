-- vshard's own router against Bucketry's members.
-- Usage: tarantool vshard_router.lua SCENARIO BUCKET_COUNT '{"rs1": ["HOST:PORT"]}'
-- A scenario that runs under load prints a line for each round, until the row `docs[0]` exists.
local check = require('check')
local fiber = require('fiber')
local json = require('json')
local router = require('vshard.router')

local scenario, bucket_count, replicasets = arg[1], tonumber(arg[2]), json.decode(arg[3])
local OPTS = {timeout = 60}
local ROWS = 60

local function configure()
    -- After a search for the master, vshard uses this in place of the caller's timeout.
    require('vshard.consts').CALL_TIMEOUT_MIN = OPTS.timeout
    local sharding = {}
    for name, addresses in pairs(replicasets) do
        sharding[name] = {master = 'auto', replicas = {}}
        for _, address in ipairs(addresses) do
            sharding[name].replicas[address] = {uri = address}
        end
    end
    router.cfg({sharding = sharding, bucket_count = bucket_count, box_cfg_mode = 'manual'})
    -- vshard does not wake the calls that wait for a master if it learns of one from a refusal.
    fiber.create(function()
        while true do
            for _, replicaset in pairs(router.routeall()) do replicaset.master_cond:broadcast() end
            fiber.sleep(0.1)
        end
    end)
end

local function call(method, id, name, ...)
    return router[method](router.bucket_id_mpcrc32(id), name, {...}, OPTS)
end

-- Runs a procedure on many buckets, and fails if one answers twice.
local function map(name, args, bucket_ids)
    local options = {timeout = OPTS.timeout, bucket_ids = bucket_ids}
    local results, count = {}, 0
    for _, reply in pairs(check.ok(router.map_callrw(name, args, options))) do
        for bucket, result in pairs(reply[1]) do
            check.equal(results[bucket], nil)
            results[bucket], count = result, count + 1
        end
    end
    return results, count
end

local function check_coverage()
    local counts, buckets = map('count', {'kv'})
    local rows = 0
    for _, count in pairs(counts) do rows = rows + count end
    check.equal({buckets, rows}, {bucket_count, ROWS})
    check.equal(map('echo', {}, {[2] = 'two', [bucket_count] = 'last'}),
                {[2] = 'two', [bucket_count] = 'last'})
end

-- Each write must run exactly once.
local function bump_all(expected)
    local workers = {}
    for id = 1, ROWS do
        workers[id] = fiber.new(function()
            check.equal(check.ok(call('callrw', id, 'bump', id)), expected)
        end)
        workers[id]:set_joinable(true)
    end
    return function()
        for _, worker in ipairs(workers) do
            local ok, err = worker:join()
            assert(ok, tostring(err))
        end
    end
end

local function rounds(meanwhile)
    bump_all(1)()
    local round = 1
    repeat
        round = round + 1
        local join = bump_all(round)
        meanwhile()
        join()
        print(round)
        io.stdout:flush()
    until check.ok(call('callrw', 0, 'get', 'docs', 0)) ~= nil
end

local scenarios = {}

function scenarios.calls()
    check.equal(router.bootstrap({if_not_bootstrapped = true, timeout = OPTS.timeout}), true)
    bump_all(1)()
    for _, method in ipairs({'callro', 'callre', 'callbro', 'callbre'}) do
        check.equal(check.ok(call(method, 7, 'get', 'kv', 7)), {id = 7, count = 1})
    end
    check.equal(check.fails(call('callrw', 1, 'fail')).code, 32)
    check.equal(check.fails(call('callrw', 1, 'absent')).code, 33)
    check.equal(check.fails(call('callro', 1, 'bump', 1)).kind, 'access_denied')

    check_coverage()
    check.equal(map('echo', {5}, {1, bucket_count}), {[1] = 5, [bucket_count] = 5})
    check.equal(check.fails(router.map_callrw('fail', {}, OPTS)).kind, 'aborted')
    local partial = check.fails(router.map_callrw('fail_on', {2}, OPTS))
    check.equal({partial.kind, partial.payload.done[1]}, {'unknown_outcome', 1})

    while router.info().bucket.available_rw < bucket_count do
        router.discovery_wakeup()
        fiber.sleep(0.01)
    end
end

function scenarios.moves()
    rounds(check_coverage)
end

function scenarios.switchovers()
    rounds(function() check.ok(call('callbro', 1, 'get', 'kv', 1)) end)
end

check.run(function()
    configure()
    scenarios[scenario]()
end)
