// The package has no types of its own; these cover what the script uses.
declare module "tarantool-driver" {
  import { EventEmitter } from "node:events";

  export default class Tarantool extends EventEmitter {
    constructor(options: object);
    call(name: string, ...values: unknown[]): Promise<any>;
    disconnect(): void;
  }
}
