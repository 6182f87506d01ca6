// Writes build/api.d.ts from the server's own OpenAPI document, so that tsc notices when the API changes under a page.
import { execFileSync } from "node:child_process";
import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import openapiTS, { astToString } from "openapi-typescript";

const DESCRIBE = `
import json
from gpuwatch.server.openapi import describe
from gpuwatch.server.routes import SHARED_ROUTES
print(json.dumps(describe(SHARED_ROUTES)))
`;

const python = process.env.PYTHON ?? (existsSync(".venv-dev/bin/python") ? ".venv-dev/bin/python" : "python3");
const document = JSON.parse(execFileSync(python, ["-c", DESCRIBE], { encoding: "utf8" }));
// The server leaves out a field that has its default.
const types = await openapiTS(document, { rootTypes: true, rootTypesNoSchemaPrefix: true, defaultNonNullable: false });
mkdirSync("build", { recursive: true });
writeFileSync("build/api.d.ts", astToString(types));
