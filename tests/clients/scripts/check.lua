-- Assertions for the Lua clients.
local json = require('json')

local check = {}

local function same(left, right)
    if type(left) ~= 'table' or type(right) ~= 'table' then
        return left == right
    end
    for key, value in pairs(left) do
        if not same(value, right[key]) then return false end
    end
    for key, value in pairs(right) do
        if not same(left[key], value) then return false end
    end
    return true
end

function check.equal(got, wanted)
    if not same(got, wanted) then
        error(('got %s, wanted %s'):format(json.encode(got), json.encode(wanted)), 2)
    end
end

-- Takes `result, error`, and returns the result.
function check.ok(result, err)
    if err ~= nil then error(json.encode(err), 2) end
    return result
end

-- Takes `result, error`, and returns the error.
function check.fails(result, err)
    if result ~= nil or err == nil then error('no error, but ' .. json.encode(result), 2) end
    return err
end

-- Tarantool would otherwise go on running its event loop.
function check.run(body)
    local ok, err = xpcall(body, debug.traceback)
    if not ok then io.stderr:write(tostring(err), '\n') end
    os.exit(ok and 0 or 1)
end

return check
