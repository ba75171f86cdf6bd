std = 'luajit'
max_line_length = 100
read_globals = {'box'}
files['vshard_storage.lua'] = {globals = {'vshard', 'app'}}
